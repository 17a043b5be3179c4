"""The KKT matrix of a model with sparse rows, which the interior-point method and sensitivities share."""
