"""The boundary with ORT's C interface: the loader stub, the vtables and the graph reader."""
