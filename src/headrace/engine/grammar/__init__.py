"""Structured output: which tokens each constrained request may write next.

The grammar library runs in processes of its own, started by the requests that need them.
Reading a vocabulary holds the interpreter lock for about a second, which would stop the step loop
from any thread; and a grammar that crashes the library costs only that process's requests.
"""
