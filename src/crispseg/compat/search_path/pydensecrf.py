"""What a child process imports as `pydensecrf` after `install`. It replaces itself with the drop-in."""

from crispseg.compat import install

install()
