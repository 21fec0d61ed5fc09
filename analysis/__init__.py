"""Reading a run: the audit, the report and the planner. Nothing that trains imports this."""
