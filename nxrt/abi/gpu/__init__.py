"""What ORT asks of a provider with memory of its own: devices, allocators, copies and streams.

All of ORT's streams on a GPU are one stream of the driver's, `Gpu.stream`. A partition may
therefore return while its work is in flight, and memory may be freed and handed out again
meanwhile: whatever its next owner does is queued behind that work. A copy for which ORT names no
stream goes on the default one, which the driver orders with ours.
"""
