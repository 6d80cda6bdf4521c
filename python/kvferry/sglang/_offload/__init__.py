"""Offload: a linker that moves prefixes straight between SGLang's pools and a store."""
