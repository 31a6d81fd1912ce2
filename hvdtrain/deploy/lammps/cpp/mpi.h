// Stands in for MPI's header, which LAMMPS's own include. The plugin calls no MPI function and reads no member whose
// place depends on this type, so one build serves any MPI, and none.
#pragma once
typedef void *MPI_Comm;
