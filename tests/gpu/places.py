"""The marks that say where each form of a test runs."""

import pytest

ON_THE_GPU = (pytest.mark.gpu, pytest.mark.timeout(900))
QUICK_LAYOUT = "shared-container"  # the one rehearsal of the quick suite
THOROUGH = (pytest.mark.real, pytest.mark.thorough)  # the other rehearsals, for scripts/test.sh --all
