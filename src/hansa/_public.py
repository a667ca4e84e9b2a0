"""Everything that `import hansa` offers."""

from hansa import errors
from hansa.core import language
from hansa.core.language import *  # noqa: F403
from hansa.errors import *  # noqa: F403

__all__: list[str] = []
__all__ += language.__all__
__all__ += errors.__all__
