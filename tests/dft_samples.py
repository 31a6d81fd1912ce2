"""Pieces of the DFT codes' output, laid out as the codes print them. Step n has energy -n and forces of n/100."""

RULE = " " + "-" * 70 + "\n"
STRESS = "  in kB      10.00000    20.00000    30.00000     4.00000     5.00000     6.00000\n"
LATTICE = (
    "      direct lattice vectors\n  4.0 0.0 0.0 0.25 0.0 0.0\n  0.0 4.0 0.0 0.0 0.25 0.0\n  0.0 0.0 4.0 0.0 0.0 0.25\n"
)
OUTCAR = (
    " vasp.5.4.4 complex\n"
    + " POTCAR:    PAW_PBE Mg_pv 13Apr2007\n POTCAR:    PAW_PBE H1.25 07Sep2000\n" * 2
    + "   number of dos      NEDOS =    301   number of ions     NIONS =      2\n"
    "   ions per type =               1   1\n"
    "   NELM   =      3;   NELMIN=  2; NELMDL= -5\n   EDIFF  = 0.1E-04   stopping-criterion for ELM\n"
    "   ZVAL   =   8.00  1.25\n   NELECT =       8.2500    total number of electrons\n"
)


def outcar_step(n, iterations=2, change="-0.1000000E-06", verdict="because EDIFF is reached", table=True):
    loop = "".join(
        f"------- Iteration {n:6}({i + 1:4})  -------\n total energy-change (2. order) :{change}  ({change})\n"
        for i in range(iterations)
    )
    rows = f"      0.00000      0.00000      0.00000  {n / 100:f} 0.000000 0.000000\n"
    rows += f"      1.{n}0000      0.00000      0.00000  {-n / 100:f} 0.000000 0.000000\n"
    return (
        f"{loop}------- aborting loop {verdict} -------\n  FORCE on cell =-STRESS\n{STRESS}{LATTICE}"
        + f" POSITION          TOTAL-FORCE (eV/Angst)\n{RULE}{rows}{RULE}" * table
        + f"  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n{RULE}  free  energy   TOTEN  =  {-n - 0.5:.8f} eV\n\n"
        f"  energy  without entropy=  0.00000000  energy(sigma->0) =  {-n:.8f}\n"
        "  enthalpy is  TOTEN    =  77.00000000 eV   P V=  3.00000000\n"
    )


def outcar_ml_step():
    text = outcar_step(9, iterations=0).partition("\n")[2].replace("10.00000", "99.00000")
    return text.replace("FORCE on", "ML FORCE on").replace("Angst)", "Angst) (ML)").replace("FREE", "ML FREE")


def ml_ab(steps):
    def section(title, content, rule="="):
        return f"{rule * 50}\n     {title}\n{'-' * 50}\n{content}\n"

    text = " 1.0 Version\n" + section("The number of configurations", len(steps), "*")
    for n in steps:
        text += f"{'*' * 50}\n     Configuration num.      {n}\n" + section("System name", "Forces")
        text += section("The number of atom types", 2) + section("The number of atoms", 2)
        text += section("Atom types and atom numbers", " Mg 1\n H 1", "*")
        text += section("Primitive lattice vectors (ang.)", " 4.0 0.0 0.0\n 0.0 4.0 0.0\n 0.0 0.0 4.0")
        text += section("Atomic positions (ang.)", f" 0.0 0.0 0.0\n 1.{n} 0.0 0.0") + section("Total energy (eV)", -n)
        text += section("Forces (eV ang.^-1)", f" {n}.0E-002 0.0 0.0\n -{n}.0E-002 0.0 0.0")
        text += section("Stress (kbar)", "     XX YY ZZ") + f"{'-' * 50}\n 10.00 20.00 30.00\n"
        text += section("XY YZ ZX", " 4.00 5.00 6.00", "-")
    return text


ESPRESSO = """     Program PWSCF v.7.2 starts on  1Jan2024
     number of atoms/cell      =            2
     number of atomic types    =            2
     scf convergence threshold =      1.0E-06
     celldm(1)=  10.000000  celldm(2)=   0.000000  celldm(3)=   0.000000
     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.100000   1.000000   0.000000 )
               a(3) = (   0.000000   0.200000   1.000000 )

     site n.     atom                  positions (alat units)
         1           Fe1 tau(   1) = (   0.0000000   0.0000000   0.0000000  )
         2           O   tau(   2) = (   0.2500000   0.2500000   0.2500000  )

"""


def espresso_header(name="Fe1", mass=55.845, potential="Fe", electrons="14.00"):
    """With the table of species, of which the first is given."""
    species = f"""     number of electrons       =        {electrons}

     atomic species   valence    mass     pseudopotential
        {name:<6}         8.00 {mass:11.5f}     {potential:<2}( 1.00)
        O              6.00    15.99900     O ( 1.00)

"""
    return ESPRESSO.replace("Fe1", name).replace("     site n.", f"{species}     site n.")


def espresso_step(n, accuracy="0.00000003"):
    return f"""!    total energy              =     {-n:.8f} Ry
     estimated scf accuracy    <       {accuracy} Ry

     Forces acting on atoms (cartesian axes, Ry/au):

     atom    1 type  1   force =     {n / 100:.8f}    0.00000000    0.00000000
     atom    2 type  2   force =    {-n / 100:.8f}    0.00000000    0.00000000
     The non-local contrib.  to forces
     atom    1 type  1   force =     0.50000000    0.00000000    0.00000000

          total   stress  (Ry/bohr**3)                   (kbar)     P=       14.71
   0.00010000   0.00004000   0.00005000         14.71      5.88      7.36
   0.00004000   0.00020000   0.00006000          5.88     29.42      8.83
   0.00005000   0.00006000   0.00030000          7.36      8.83     44.13

"""


def espresso_move(positions="crystal", cell=None):
    vectors = f"CELL_PARAMETERS ({cell})\n 3.0 0.0 0.0\n 0.5 3.0 0.0\n 0.0 0.2 3.0\n\n" if cell else ""
    return f"{vectors}ATOMIC_POSITIONS ({positions})\nFe1  0.0 0.0 0.1  0 0 0\nO  0.4 0.5 0.6\n\n"


def gaussian_job(route, *steps, state="0 Multiplicity = 1"):
    return f" Entering Gaussian System, Link 0=g16\n{RULE} {route}\n{RULE} Charge = {state}\n{''.join(steps)}"


GAUSSIAN_END = " 1\\1\\GINC-NODE\\Force\\\n #p ccsd\\\\\n CCSD(T)=-9.5\\@\n Normal termination of Gaussian 16\n"


def gaussian_geometry(n, kind="Input"):
    x, z = (n / 10 + 1, 0) if kind == "Input" else (0, n / 10 + 1)
    return (
        f"     {kind} orientation:\n{RULE} Center Atomic Atomic Coordinates (Angstroms)\n Number Number Type X Y Z\n"
        f"{RULE}  1  9  0  0.000000 0.000000 0.000000\n  2  1  0  {x:f} 0.000000 {z:f}\n{RULE}"
    )


def gaussian_forces(n):
    return (
        f"{RULE} Center     Atomic                   Forces (Hartrees/Bohr)\n Number Number X Y Z\n{RULE}"
        f"  1  9  {n / 100:f} 0.000000 0.000000\n  2  1  {-n / 100:f} 0.000000 0.000000\n{RULE}"
    )


def gaussian_step(n, before="", after="", forces=True):
    geometry = gaussian_geometry(n) + gaussian_geometry(n, "Standard")
    return f"{geometry}{before} SCF Done:  E(RHF) =  {-n:f}  A.U. after 9 cycles\n{after}" + gaussian_forces(n) * forces


def cp2k_header(kind="ENERGY_FORCE", ensemble="NVT"):
    return f"""  **** **** ******  **  PROGRAM STARTED AT               2025-01-15 10:30:00.000
 GLOBAL| Project name                  md
 GLOBAL| Run type                      {kind}
 CELL| Vector a [angstrom]:       4.123     0.000     0.000   |a| =     4.123456
 CELL| Vector b [angstrom]:       0.000     4.000     0.000   |b| =     4.000000
 CELL| Vector c [angstrom]:       0.000     0.000     4.000   |c| =     4.000000
 CELL| Angle (b,c), alpha [degree]:    90.000000
 CELL| Angle (a,c), beta  [degree]:    90.000000
 CELL| Angle (a,b), gamma [degree]:    90.000000
 CELL| Periodicity                     XY
 DFT| Charge                           -1
 MD_PAR| Ensemble type                 {ensemble}
 MODULE QUICKSTEP: ATOMIC COORDINATES IN ANGSTROM

   Atom Kind Element         X             Y             Z       Z(eff)     Mass
      1    1 O     8      0.000000      0.000000      0.000000   6.0000  15.9994
      2    2 H     1      1.000000      0.000000      0.000000   1.0000   1.0079

"""


def cp2k_step(n, verdict="converged in 9 steps"):
    return f"""  Leaving inner SCF loop after reaching    20 steps.
  *** SCF run {verdict} ***
 ENERGY| Total FORCE_EVAL ( QS ) energy [hartree]          {-n:.15f}

 FORCES| Atomic forces [hartree/bohr]
 FORCES|   Atom     x               y               z               |f|
 FORCES|      1 {n / 100:.8E} 0.00000000E+00 0.00000000E+00   {n / 100:.8E}
 FORCES|      2 {-n / 100:.8E} 0.00000000E+00 0.00000000E+00   {n / 100:.8E}
 FORCES| Sum   0.00000000E+00  0.00000000E+00  0.00000000E+00

 STRESS| Analytical stress tensor [bar]
 STRESS|                        x                   y                   z
 STRESS|      x   1.000E+04   4.000E+03   6.000E+03
 STRESS|      y   4.000E+03   2.000E+04   5.000E+03
 STRESS|      z   6.000E+03   5.000E+03   3.000E+04
 MD| Step number                {n}
"""


def cp2k_xyz(steps, forces=False):
    return "".join(
        f"       2\n i = {n:8}, time = {n:12.3f}, E = {-n:20.10f}\n"
        f"  O {n / 100 if forces else 0:.10f} 0.0000000000 0.0000000000\n"
        f"  H {-n / 100 if forces else 1 + n / 10:.10f} 0.0000000000 0.0000000000\n"
        for n in steps
    )


def cp2k_cells(steps):
    return "#   Step   Time [fs]\n" + "".join(
        f"{n} {n}.000 {4 + n}.0 0.0 0.0 0.5 4.0 0.0 0.0 0.0 4.0 64.0\n" for n in steps
    )
