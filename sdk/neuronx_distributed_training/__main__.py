from neuronx_distributed_training import main

main()
