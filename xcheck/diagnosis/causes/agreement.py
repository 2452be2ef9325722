import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import Cause
from xcheck.diagnosis.noise import EXACT
from xcheck.diagnosis.values import flat
from xcheck.records.errors import counted
from xcheck.records.explanation import Finding
from xcheck.records.tensors import Array


class Agreement(Cause):
    """There is nothing to explain."""

    id = "none"
    order = 0

    def conclude(self, case: Case, errors: Array) -> Finding | None:
        if errors.max() > 10 * EXACT or errors.mean() > EXACT:
            return None
        pairs = [(flat(ours[case.rows]), flat(case.observed[name][case.rows])) for name, ours in case.reference.items()]
        is_identical = all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs)
        how = "identical" if is_identical else "the same, to the precision that they were stored with,"
        evidence = f"The outputs are {how} on {counted(len(errors), 'frame')}."
        return Finding(self.id, True, "agrees with the reference", evidence, "Nothing to fix.", frames=len(errors))
