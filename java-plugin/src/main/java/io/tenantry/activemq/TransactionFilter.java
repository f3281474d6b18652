package io.tenantry.activemq;

import io.tenantry.internal.Rules.Operation;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.ConsumerBrokerExchange;
import org.apache.activemq.broker.ProducerBrokerExchange;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.LocalTransactionId;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.TransactionId;

/**
 * Keeps each client to its own transactions, and refuses to commit one in which an operation was
 * refused.
 */
final class TransactionFilter extends ClientFilter {
  TransactionFilter(Broker next, Guard guard) {
    super(next, guard);
  }

  private void check(ConnectionContext context, TransactionId id) {
    Client client = restricted(context);
    // The broker may open a transaction of its own to copy a client's message.
    if (client == null || client == guard.actingFor.get()) {
      return;
    }
    if (id instanceof LocalTransactionId) {
      client.requireOwn(((LocalTransactionId) id).getConnectionId().getValue());
    } else {
      client.require(Operation.XA, "an XA transaction");
    }
  }

  private void markRollbackOnly(ConnectionContext context, TransactionId id, Exception refusal) {
    Client client = guard.client(context);
    if (guard.enforcing && client != null && !client.isLocal()) {
      client.transactions.markRollbackOnly(id, refusal);
    }
  }

  @Override
  public void send(ProducerBrokerExchange exchange, Message message) throws Exception {
    TransactionId id = message.getTransactionId();
    if (id == null) {
      super.send(exchange, message);
      return;
    }
    try {
      check(exchange.getConnectionContext(), id);
      super.send(exchange, message);
    } catch (Exception refusal) {
      markRollbackOnly(exchange.getConnectionContext(), id, refusal);
      throw refusal;
    }
  }

  @Override
  public void acknowledge(ConsumerBrokerExchange exchange, MessageAck ack) throws Exception {
    TransactionId id = ack.getTransactionId();
    if (id == null) {
      super.acknowledge(exchange, ack);
      return;
    }
    try {
      check(exchange.getConnectionContext(), id);
      super.acknowledge(exchange, ack);
    } catch (Exception refusal) {
      markRollbackOnly(exchange.getConnectionContext(), id, refusal);
      throw refusal;
    }
  }

  @Override
  public void beginTransaction(ConnectionContext context, TransactionId id) throws Exception {
    check(context, id);
    super.beginTransaction(context, id);
  }

  @Override
  public int prepareTransaction(ConnectionContext context, TransactionId id) throws Exception {
    check(context, id);
    return super.prepareTransaction(context, id);
  }

  @Override
  public void commitTransaction(ConnectionContext context, TransactionId id, boolean onePhase)
      throws Exception {
    check(context, id);
    Client client = client(context);
    Exception refusal = client == null ? null : refusalIn(client, id);
    boolean committed = false;
    try {
      if (refusal != null) {
        super.rollbackTransaction(context, id);
        throw Internals.transactionRolledBack(
            "the transaction was rolled back, because an operation in it was refused: "
                + refusal.getMessage(),
            refusal);
      }
      super.commitTransaction(context, id, onePhase);
      committed = true;
    } finally {
      end(context, id, committed);
    }
  }

  /**
   * Why a transaction may not commit, or null. Its sends are decided again if policy may have
   * changed since.
   */
  private Exception refusalIn(Client client, TransactionId id) {
    try {
      for (ActiveMQDestination destination :
          client.transactions.allowedEarlier(id, guard.generation())) {
        // A temporary destination whose creator has gone takes its messages with it either way.
        if (!destination.isTemporary() || guard.creatorOf(destination) != null) {
          client.requireSend(destination);
        }
      }
    } catch (SecurityException denial) {
      client.transactions.markRollbackOnly(id, denial);
    }
    return client.transactions.refusalIn(id);
  }

  @Override
  public void rollbackTransaction(ConnectionContext context, TransactionId id) throws Exception {
    check(context, id);
    end(context, id, false);
    super.rollbackTransaction(context, id);
  }

  @Override
  public void forgetTransaction(ConnectionContext context, TransactionId id) throws Exception {
    check(context, id);
    end(context, id, false);
    super.forgetTransaction(context, id);
  }

  private void end(ConnectionContext context, TransactionId id, boolean committed) {
    Client client = context == null ? null : guard.client(context);
    if (client != null) {
      client.transactions.end(id, committed);
    }
  }

  @Override
  public TransactionId[] getPreparedTransactions(ConnectionContext context) throws Exception {
    Client client = restricted(context);
    if (client != null) {
      client.require(Operation.XA, "an XA transaction");
    }
    return super.getPreparedTransactions(context);
  }
}
