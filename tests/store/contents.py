import numpy as np

from xcheck.store.repo import Repo


def stored(experiment):
    """All that must be equal in two records of the same run."""
    with Repo() as store:
        reader = store.reader(store.find(experiment))
        batch = reader.batch(np.arange(len(reader)))
    return batch.names, batch.labels, batch.digests, {name: values.tobytes() for name, values in batch.outputs.items()}
