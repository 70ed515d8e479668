module solver
contains
  real function relax(x)
    real, intent(in) :: x
    relax = x / 2 + 1
  end function
end module

program main
  use solver
  real :: x = 0
  do i = 1, 10
    x = relax(x)
  end do
  print '(f5.3)', x
end program
