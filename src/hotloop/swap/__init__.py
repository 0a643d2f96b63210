"""The slow tier of the KV cache, and the moving of pages that the allocator asks for."""
