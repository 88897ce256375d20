"""Lets a forked child run CPU kernels and models after its parent has."""

import os


def stop_openmp_threads() -> None:
    """Ends the threads of GNU OpenMP, which starts them again when it next needs them.

    A forked child inherits its record of them but not the threads, and would wait for them for ever.
    """
    from threadpoolctl import ThreadpoolController

    omp_pause_soft = 1
    for library in ThreadpoolController().select(prefix="libgomp").lib_controllers:
        if hasattr(library.dynlib, "omp_pause_resource_all"):  # since GCC 9
            library.dynlib.omp_pause_resource_all(omp_pause_soft)


os.register_at_fork(before=stop_openmp_threads)
