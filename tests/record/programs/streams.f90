! Formatted and unformatted output, on units that only the program's end closes.
program streams
  integer :: each
  open (10, file="written", form="unformatted")
  do each = 1, 5000
    write (10) each
    print *, each
  end do
end program
