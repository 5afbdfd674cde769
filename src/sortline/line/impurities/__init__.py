"""Impurity (foreign object) detection by background subtraction, after the herb paper (MoLi-Net)."""
