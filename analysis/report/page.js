// What the parts share, and the header. Strings reach the page only as text nodes, through `make` and `append`.
"use strict";
const $ = (selector) => document.querySelector(selector);
const run = JSON.parse($("#data").textContent);

function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

function painted(node, colour) {
  node.style.setProperty("--colour", `var(--${colour})`);
  return node;
}

const key = (colour, text) => painted(make("span.key", make("bdi", text)), colour);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(1);
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3));
}

function duration(seconds) {
  if (seconds < 120) return `${+seconds.toFixed(seconds < 10 ? 3 : 1)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

// A round distance between about `most` ticks.
function stride(span, most) {
  const power = 10 ** Math.floor(Math.log10(span / most));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= (span / most) * 0.999);
}

function ticks(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

// `describe` gives the lines to show for a pointer's place, or none.
function explain(node, describe) {
  const tip = $("#tip");
  node.addEventListener("pointerleave", () => (tip.hidden = true));
  node.addEventListener("pointermove", (event) => {
    const lines = describe(event) ?? [];
    tip.replaceChildren(...lines.map((line) => make("div", line)));
    tip.hidden = !lines.length;
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${Math.max(Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8), 0)}px`;
  });
}

// `show` is called with the first policy now, and with each that is chosen later.
const views = [];
function withPolicy(show) {
  views.push(show);
  show(run.policies[0]);
}

const notes = (part) => part.notes.map((note) => make("p.note", note));

{
  const { timeline } = run;
  const buttons = run.policies.map((policy) => {
    const button = make("button", policy.name);
    button.onclick = () => views.forEach((show) => show(policy));
    return button;
  });
  if (buttons.length > 1) $("#policies").append(...buttons);
  document.title = `${run.name} · Offbeat report`;
  $("h1").append(run.name);
  run.recipe ? $("#whole pre").append(run.recipe) : $("#whole").remove();
  for (const part of ["timeline", "episodes"]) $(`#${part} h2`).after(...notes(run[part]));

  withPolicy((policy) => {
    const { curves } = policy;
    const curve = (title, label) =>
      curves.panels.find((each) => each.title === title).series.find((each) => each.label === label)?.points ?? [];
    const [reward, lags] = [curve("Reward", "mean"), curve("Lag", "max").map((point) => point[1])];
    const figures = [
      ["Steps", number(curves.steps)],
      ["Training time", curves.seconds && duration(curves.seconds)],
      ["Reward", reward.length && `${number(reward[0][1])} → ${number(reward.at(-1)[1])}`],
      ["Largest lag", lags.length && number(Math.max(...lags))],
      ["Dense ÷ sent", curves.saving && `${number(curves.saving)}×`],
      ["Workers lost", number(timeline.lost)],
    ].filter(([, value]) => value);
    const about = [policy.name, policy.model, policy.algorithm, timeline.finished ? "finished" : "not finished", run.written];
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", run.policies[index] === policy));
    $("#about").replaceChildren(about.filter(Boolean).join(" · "));
    $("#figures").replaceChildren(...figures.map(([name, value]) => make("div", make("dt", name), make("dd", value))));
    $("#recipe").replaceChildren(policy.recipe);
    $("#recipe").previousSibling.replaceChildren(policy.name ? `Recipe of ${policy.name}` : "Recipe");
  });
}
