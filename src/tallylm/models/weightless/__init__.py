"""Language models made of `ramnet` neurons alone. Their one fitted number is a temperature."""

from tallylm.models.weightless.clusters import BitClusters, TokenClusters

__all__ = ["BitClusters", "TokenClusters"]
