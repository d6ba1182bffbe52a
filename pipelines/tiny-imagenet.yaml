# Tiny ImageNet (Le and Yang 2015), at 64 px. Its val split serves as the test split.
data: tiny-imagenet
