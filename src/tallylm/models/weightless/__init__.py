"""Language models made of `ramnet` neurons alone. Their one fitted number is a temperature."""

from tallylm.models.weightless.bit_clusters import BitClusters
from tallylm.models.weightless.token_clusters import TokenClusters

__all__ = ["BitClusters", "TokenClusters"]
