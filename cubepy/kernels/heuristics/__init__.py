"""Every choice of kernel and tile size that depends on the hardware."""
