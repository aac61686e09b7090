"""What ORT asks of a provider with memory of its own: devices, allocators, copies and streams.

Every call that ORT makes here returns with its device work finished. So memory is idle whenever
ORT frees it, and the pool may hand it to another stream at once.
"""
