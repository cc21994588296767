import pytest

pytest.register_assert_rewrite(f"{__package__}.cases", f"{__package__}.deployment")
