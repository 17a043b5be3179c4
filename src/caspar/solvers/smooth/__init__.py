"""Methods for any smooth cost: L-BFGS and a trust region."""
