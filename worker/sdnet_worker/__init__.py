"""The service that offers one device to the cluster."""
