"""Reading the records of an indexed corpus by position.

Start at `Reader.read`. It asks the manifest which shards hold the positions, and `OpenShards` maps
them: straight from a plain local `DataFile`, or else from the cache, which `ShardLoader` fills.
`decoding` has the format decode the records, and a `Projection` applies `fields=` and `defaults=`.
Meanwhile a `Fetcher` may fill the cache ahead of the reads.
"""
