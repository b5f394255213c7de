"""The parts that published attacks add to `ProjectedNoise`. `uapjax.presets` assembles them."""
