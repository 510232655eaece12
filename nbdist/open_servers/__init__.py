"""Meeting points for plain scripts. Unlike a cluster's link, they are open to the whole LAN."""
