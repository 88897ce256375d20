"""CuPy's errors. The runtime's codes that occur here equal the driver's."""

from cuda.bindings.driver import CUresult


class CudaError(RuntimeError):
    def __init__(self, status, detail=""):
        self.status = CUresult(status)
        super().__init__(f"{self.status.name} {detail}".strip())


class CUDADriverError(CudaError):
    pass


class CUDARuntimeError(CudaError):
    pass
