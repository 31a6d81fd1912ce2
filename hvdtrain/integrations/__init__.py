"""Other packages' trainers on HorovodMixin. Each module needs its package."""
