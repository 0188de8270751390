"""The split rank-2r layer, for recipes that start with an offset: a trained half and a frozen half."""
