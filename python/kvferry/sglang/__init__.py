"""The plugin for SGLang, which docs/sglang.md describes. Only this package imports SGLang.

Each of an engine's ranks runs a scheduler of its own. The ranks that serve one request must all
take the same branches, so whatever one rank alone finds out is first agreed among them.
"""
