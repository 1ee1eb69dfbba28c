"""The marks that say where each form of a test runs."""

import pytest

ON_THE_GPU = (pytest.mark.gpu, pytest.mark.timeout(900))
CI_LAYOUT = "shared-container"  # the one rehearsal that CI runs
THOROUGH = (pytest.mark.real, pytest.mark.thorough)  # the other rehearsals, for scripts/test.sh --all
