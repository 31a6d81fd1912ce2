"""The store, in which parsed frames are kept between runs."""
