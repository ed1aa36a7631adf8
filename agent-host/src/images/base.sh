# shellcheck shell=sh
# The `base` template, and the empty disk that other images and volumes start as.
workstation login

# The smallest disk that a session can have. The guest grows it when it boots.
pack disk.ext4 1G -J size=64
mkdir tree
pack blank.ext4 1G -J size=64
