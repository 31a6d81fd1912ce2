"""Everything that touches Horovod. Nothing here knows about atoms."""
