"""What a run needs, on either device: the executor, memory and errors. Nothing here plans."""
