"""HorovodMixin, which makes a user's own trainer parallel."""
