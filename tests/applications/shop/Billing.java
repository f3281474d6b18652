package shop;

import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.jms.annotation.JmsListener;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.jms.support.JmsHeaders;
import org.springframework.messaging.handler.annotation.Header;

/**
 * A Spring Boot service that turns each order into an invoice, in one JMS transaction. It fails the
 * first attempt at every fiftieth order after it has sent the invoice, so that is rolled back.
 */
@SpringBootApplication
public class Billing {
  private final JmsTemplate jms;

  public Billing(JmsTemplate jms) {
    this.jms = jms;
  }

  public static void main(String[] arguments) {
    SpringApplication.run(Billing.class, arguments);
    System.out.println("ready");
  }

  @JmsListener(destination = "orders")
  public void bill(String order, @Header(JmsHeaders.REDELIVERED) boolean redelivered) {
    System.out.println((redelivered ? "again orders " : "got orders ") + order);
    jms.convertAndSend("invoices", order);
    if (!redelivered && Integer.parseInt(order.substring(order.indexOf('#') + 1)) % 50 == 49) {
      throw new IllegalStateException("the ledger is busy");
    }
  }
}
