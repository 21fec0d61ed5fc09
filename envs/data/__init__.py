"""Sources of prompts. A source gives the rows of a clean file, or a TaskError that names file, line and cause."""

from envs.data.dataset import Dataset
from envs.data.sources import absolute, load_source, load_sources

__all__ = ["Dataset", "absolute", "load_source", "load_sources"]
