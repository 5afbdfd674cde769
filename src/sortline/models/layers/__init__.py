"""Network layers: attention, downsampling, upsampling and feature fusion."""
