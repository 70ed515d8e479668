program ring
  use mpi
  implicit none
  integer :: rank, error, token(3), total
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  token = rank
  if (rank == 0) call MPI_Send(token, 3, MPI_INTEGER, 1, 3, MPI_COMM_WORLD, error)
  if (rank == 1) call MPI_Recv(token, 3, MPI_INTEGER, 0, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
  call MPI_Allreduce(rank, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Finalize(error)
end program
