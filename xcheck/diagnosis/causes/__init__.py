"""One file per cause. A subclass of `Cause` in any module here is found and tried."""
