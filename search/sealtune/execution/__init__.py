"""Where jobs run: in the calling process, in worker processes, or on Ray."""
