"""Real-time inspection on a conveyor belt: tracking, counting and outputs. This package never imports torch."""
