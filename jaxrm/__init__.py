"""Train reward models, value models and verifiers on any JAX mesh.

`__init__.pyi` lists the public API. Its names load on first use, so `import jaxrm` is quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
