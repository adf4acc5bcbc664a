"""The same file gives the same boxes on every runtime. docs/runtimes.md says how to run this."""
