"""Runs engines inside other programs: the thread-safe Engine, its simulator, timing and Triton."""
