"""ORT's own ops, of the domain `com.microsoft`."""
