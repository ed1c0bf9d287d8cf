"""Images with no engine: each layer is unpacked once, for every image and provider. See `store`."""
