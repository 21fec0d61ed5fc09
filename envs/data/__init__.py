"""Sources of prompts. A source gives the rows of a clean file, or a TaskError that names file, line and cause."""

from offbeat.envs.data.dataset import Dataset
from offbeat.envs.data.sources import absolute, load_source, load_sources

__all__ = ["Dataset", "absolute", "load_source", "load_sources"]
