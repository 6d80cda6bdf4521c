"""Prefill to decode, as SGLang's transfer back end `kvferry`.

Prefill's ranks list their agents in a directory on SGLang's bootstrap port. After that, everything
about a request travels between agents, under the keys of `plan.py`.
"""
