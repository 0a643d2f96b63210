"""Holds the kernels, with their tilings, epilogues and memory layouts. Those at this level serve every device."""
