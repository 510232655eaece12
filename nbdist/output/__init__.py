"""What the ranks printed and displayed, merged and made readable. No sockets here."""
